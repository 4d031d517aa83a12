"""Arguments and printing. Each command imports what it calls only when it runs."""
