"""Packaging a bundle for a program in another language, or for one device. The entry point is `package_bundle`."""
