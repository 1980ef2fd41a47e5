"""Hold a stream's samples in a temporary file, so that ranks can share them out as those of any other dataset."""

import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Iterable
from typing import Any

from torch.utils.data import Dataset

from composer_ft.data.fingerprint import Digested
from composer_ft.utils import liveness


class StoredSamples(Dataset[Any], Digested):
    """The file has no name, so nothing else can write to it, and it goes with the process."""

    def __init__(self, samples: Iterable[Any], digest: str) -> None:
        self.digest = digest
        self._ends = array("q", [0])
        with tempfile.TemporaryFile() as file:
            for sample in samples:
                self._ends.append(self._ends[-1] + file.write(pickle.dumps(sample)))
                liveness.tick()
            self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> Any:
        start = self._ends[index]
        return pickle.loads(os.pread(self._descriptor, self._ends[index + 1] - start, start))
