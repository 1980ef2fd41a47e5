"""Every use of a private name of Composer. After an upgrade, look here first."""
