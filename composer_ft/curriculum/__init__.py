"""Train one model through stages on several datasets, from one YAML file.

``composer-ft run`` takes these steps:

1. ``config`` reads and validates the file, and ``edits`` compares it with the saved run. Neither imports torch.
2. ``plan`` builds the model, data, schedulers and algorithms that the file names, through ``build``.
3. ``dry_run`` checks that they fit together.
4. ``run`` trains each stage as one ``fit()``, and ``export`` writes the weights.

The built-in models and datasets are in ``components``, which also says how to add one.
"""
