"""Every use of a private name of torch or torchmetrics. After an upgrade, look here first."""
