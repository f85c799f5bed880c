web: python -m adapters.cli run
