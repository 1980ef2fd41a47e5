"""Read the rows of files and of the ``datasets`` library. Nothing here knows of tokens."""
