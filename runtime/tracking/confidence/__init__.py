"""The optional stage that estimates whether the box is on the target."""
