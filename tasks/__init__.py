"""One package per script, and `vision` for what two or more of them need."""
