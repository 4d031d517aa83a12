"""The optional stage that searches the frame for a lost target."""
