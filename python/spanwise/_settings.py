from collections.abc import Mapping

from spanwise._core import Error, Settings


def check_text(text: str, what: str) -> str:
    """Refuses lone surrogates, which is also how Python reads bytes that are not UTF-8."""
    if not isinstance(text, str):
        raise Error(f"{what} must be a string, not {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise Error(f"{what} is not valid UTF-8, at character {error.start + 1}.") from None
    return text


def parse_settings(given: Mapping[str, object]) -> Settings:
    """None stands for a setting's default."""
    settings = Settings()
    for name, value in given.items():
        check_text(name, "A setting's name")
        text = settings.get(name) if value is None else str(value)
        settings.set(name, check_text(text, f"The setting {name}"))
    return settings
