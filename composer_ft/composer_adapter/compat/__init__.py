"""What a Composer program expects of ``load_path``, of a used folder, of its own savers and of extra saves."""
