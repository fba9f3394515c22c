"""One safetensors file for each prior, with the JSON tree in its metadata."""

import json
import os
import shutil
import uuid
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import safetensors.torch
import torch
from torch import Tensor, nn

from botorch_empirical.errors import InputError
from botorch_empirical.storage.codec import Decoder, Encoder

FORMAT = "botorch_empirical"
VERSION = 1


class Storable:
    """Gives `save` and `load` to a class that is marked `@storable`."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file. If that fails, an older file at `path` stays as it was."""
        write_atomically(Path(path), self.to_bytes())

    def to_bytes(self) -> bytes:
        """The content of the file that `save` writes."""
        encoder = Encoder()
        header = json.dumps({"version": VERSION, "content": encoder.encode(self)})
        return safetensors.torch.save(encoder.tensors, {FORMAT: header})

    @classmethod
    def from_bytes(cls, data: bytes, *modules: nn.Module) -> Self:
        """The inverse of `to_bytes`."""
        with TemporaryDirectory() as folder:  # safetensors reads metadata from files
            path = Path(folder, "prior")
            path.write_bytes(data)
            try:
                return cls.load(path, *modules)
            except InputError as error:
                raise InputError(str(error).replace(str(path), "The data")) from error

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *modules: nn.Module,
        mean_module: nn.Module | None = None,
        covar_module: nn.Module | None = None,
        device: torch.device | str = "cpu",
    ) -> Self:
        """Read a file written by `save`.

        Args:
            path: The file.
            modules: An instance of each custom module in it, built as it was when
                saved. It is copied, and the copy gets the saved weights.
            mean_module: The same, by name.
            covar_module: The same, by name.
            device: Where the tensors go.
        """
        content, tensors = _read(Path(path), device)
        custom = [m for m in (*modules, mean_module, covar_module) if m is not None]
        try:
            found = content["class"]
            if found not in {cls.__name__, *(c.__name__ for c in cls.__subclasses__())}:
                raise InputError(
                    f"{path} holds an object of class {found}, not {cls.__name__}. "
                    f"Use {found}.load."
                )
            with torch.random.fork_rng(devices=[]):  # some constructors draw weights
                return Decoder(tensors, custom).decode(content)
        except InputError:
            raise
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as e:
            raise InputError(f"{path} is damaged: {e!r}.") from e


def write_atomically(path: Path, data: bytes) -> None:
    """Readers see the old file or the whole new one, never a part."""
    path = path.resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The folder {path.parent} does not exist.")
    if path.exists() and not path.is_file():  # the rename would replace a device
        raise InputError(f"{path} is not a regular file. Name the file to write.")
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _read(path: Path, device: torch.device | str) -> tuple[Any, dict[str, Tensor]]:
    if path.is_dir():
        raise InputError(f"{path} is a folder, not a saved prior.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})[FORMAT])
            version, content = header["version"], header["content"]
            if version > VERSION:
                raise InputError(
                    f"{path} has format version {version}, but this release reads up "
                    f"to version {VERSION}. Upgrade botorch_empirical."
                )
            # Copied, so that the prior outlives any later change to the file.
            names = file.keys()
            return content, {k: file.get_tensor(k).to(device, copy=True) for k in names}
    except safetensors.SafetensorError as error:
        raise InputError(
            f"{path} is truncated, or is not a saved prior ({error})."
        ) from error
    except (KeyError, TypeError, json.JSONDecodeError) as error:
        raise InputError(f"{path} was not saved by botorch_empirical.") from error
