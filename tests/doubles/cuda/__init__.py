"""Test double: see driver.py."""
