# Regulars on PostgreSQL. Besides the tokens, .env needs REGULARS_KEY and POSTGRES_PASSWORD.
services:
  bot:
    build: .
    env_file: .env
    environment:
      DATABASE_URL: postgres://regulars:${POSTGRES_PASSWORD}@db/regulars
      REGULARS_KEY: ${REGULARS_KEY:?put data/key or the output of `openssl rand -hex 32` in .env}
    volumes:
      - ./config.toml:/bot/config.toml:ro
      - data:/bot/data
    depends_on:
      db:
        condition: service_healthy
    restart: unless-stopped
    stop_grace_period: 30s

  db:
    image: postgres:17-bookworm
    environment:
      POSTGRES_USER: regulars
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?put the output of `openssl rand -hex 16` in .env}
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      test: pg_isready --host 127.0.0.1 --username regulars
      interval: 5s
    restart: unless-stopped

volumes:
  data:
  postgres:
