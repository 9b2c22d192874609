"""Changes the user's workshop.toml, and leaves the rest of it as they wrote it."""

from workshop.config.reading import read, read_text, tidied
from workshop.config.values import Config
from workshop.errors import WorkshopError
from workshop.files import write_atomically


def save_model(config: Config, model: str) -> None:
    import tomlkit

    path = config.user_file
    read(path)  # A file that has broken since it was loaded is reported, not rewritten.
    text = read_text(path)
    document = tomlkit.parse(tidied(text))
    document["model"] = model
    edited = tomlkit.dumps(document).replace("\n", "\r\n" if "\r\n" in text else "\n")
    try:
        write_atomically(path, edited.encode(), 0o600)
    except OSError as error:
        raise WorkshopError(f"{path}: cannot save the model: {error.strerror}") from None
