"""Writing files so that they survive a power cut, and reading the ones that people write."""

import fcntl
import os
import secrets
import shutil
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeVar

from pydantic import BaseModel, ValidationError

from tracelake.core.errors import BadInput, explain

Model = TypeVar("Model", bound=BaseModel)
MAX_INPUT_BYTES = 64 * 2**20


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def cache_folder() -> Path:
    """For downloads, which all of a user's homes share."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tracelake"


def make_folder(path: Path) -> None:
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(exist_ok=True)
        sync(path.parent)


@contextmanager
def draft_of(path: Path, *, replace: bool = True, mode: int = 0o666) -> Iterator[IO[bytes]]:
    """`path` appears whole and synced, or not at all. Without `replace`, the first of several writers wins."""
    make_folder(path.parent)
    draft = path.with_name(f".{secrets.token_hex(8)}.draft")
    try:
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if replace:
            draft.replace(path)
        else:
            with suppress(FileExistsError):
                os.link(draft, path)
    finally:
        draft.unlink(missing_ok=True)
    sync(path.parent)


def write_durably(path: Path, content: bytes, *, replace: bool = True, mode: int = 0o666) -> None:
    with draft_of(path, replace=replace, mode=mode) as file:
        file.write(content)


@contextmanager
def new_folder(out: Path, option: str = "--out") -> Iterator[Path]:
    """A draft that takes its place once the block ends well."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise BadInput(f"{option} {out}: exists, and is not an empty folder")
    if out.resolve() == Path.cwd():
        raise BadInput(f"{option} {out}: is the working folder; name one inside it")
    make_folder(draft := out.resolve().with_name(f".{secrets.token_hex(8)}.draft"))
    try:
        yield draft
        draft.replace(out.resolve())
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def locked(path: Path, *, wait: bool, shared: bool = False) -> Iterator[bool]:
    """Whether this process got the lock. The kernel frees it when its holder dies, however it dies."""
    with path.open("r" if path.exists() and not os.access(path, os.W_OK) else "a") as lock:
        held = False
        with suppress(BlockingIOError):
            fcntl.flock(lock, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
            held = True
        yield held


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_INPUT_BYTES + 1)
        if len(content) > MAX_INPUT_BYTES:
            raise BadInput(f"{path}: larger than the limit of {MAX_INPUT_BYTES // 2**20} MiB")
        return content.decode("utf-8-sig")
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from None


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise BadInput(f"{path}: not valid TOML: {error}") from None
    except RecursionError:
        raise BadInput(f"{path}: nested too deeply") from None


def validated(model: type[Model], content: object, place: object) -> Model:
    """Check JSON text or parsed values against `model`, naming `place` in the error."""
    try:
        return model.model_validate_json(content) if isinstance(content, str) else model.model_validate(content)
    except ValidationError as error:
        raise BadInput(f"{place}: {explain(error)}") from None
