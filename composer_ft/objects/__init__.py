"""Save and restore the state that objects hold outside any ``state_dict``, such as a sampler's order or a new layer.

A restart runs the script again, which builds the same objects again. So a checkpoint needs only what training has
changed in them, and a restore writes that into the new objects in place. Objects that shared a list share it again,
and an edit to a value that training never changed takes effect.

1. **Find.** ``walk`` visits all that a model, an optimizer or a loader holds, and names each object by its path, such
   as ``loader.dataset.transform``. ``policies`` decides which objects are *tracked*, and how closely.
2. **Record.** ``graph`` gives each a *node* with its *baseline*: its ``fields`` before the first fit that uses it.
3. **Save.** ``changes.capture`` collects the fields that differ from the baseline. ``encoding`` turns them into
   ordinary values, in which a reference to an object with a node is a *link*: that object's path.
4. **Restore.** ``changes.restore`` decodes the fields and writes them into the objects at the same paths. An object
   that training has created has no path, and is rebuilt from its attributes if ``classes`` allows that.

The paths and the encoded values are part of the storage format.
"""
