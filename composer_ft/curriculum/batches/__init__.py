"""Find the samples of any step of a curriculum, without training.

``lookup`` takes these steps: ``weightless`` gets the tokenizer, ``timeline`` places the step in its stage, ``changes``
checks that the file still describes that data, ``seeking`` or ``streams`` reads it, ``samples`` decodes it, and
``fate`` says what the run does with it. ``display`` prints the result.
"""
