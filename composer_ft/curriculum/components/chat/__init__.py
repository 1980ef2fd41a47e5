"""The datasets ``chat`` and ``preferences``: from a row, through messages and a template, to tokens."""
