"""The bindings use private names of their frameworks, which any release may take away."""

import pkgutil
from typing import Any, NamedTuple


class PrivateNames(NamedTuple):
    """Turns a missing name into an error that says what to install."""

    installed: str
    tested: str

    def need(self, *names: str) -> None:
        """Each is written "module:attribute"."""
        for name in names:
            try:
                pkgutil.resolve_name(name)
            except (ImportError, AttributeError) as error:
                raise self._missing(name.replace(":", ".")) from error

    def get(self, owner: object, name: str) -> Any:
        """For the attributes of instances, which cannot be checked on import."""
        try:
            return getattr(owner, name)
        except AttributeError as error:
            raise self._missing(f"{type(owner).__name__}.{name}") from error

    def _missing(self, name: str) -> ImportError:
        return ImportError(
            f"Embertier needs {name}, which is not in {self.installed}; install {self.tested}, "
            "which this release was tested with, or upgrade Embertier"
        )
