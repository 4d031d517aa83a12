"""Commands that run or inspect a bundle on a device, one module for each."""
