"""Video files, live streams, result writers and the preview window."""
