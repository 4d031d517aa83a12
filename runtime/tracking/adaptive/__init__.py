"""The optional stage that reduces the work on easy frames."""
