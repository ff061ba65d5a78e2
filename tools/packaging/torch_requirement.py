"""Tells scikit-build-core which PyTorch a distribution requires.

c10d has no stable ABI, so a wheel requires the minor version that it was built
with. An sdist can be built with any that the build itself accepts.
"""

from collections.abc import Mapping
from importlib.metadata import PackageNotFoundError, version
from typing import Any


class Provider:
    def build_state(self, state: str) -> None:
        self.is_sdist = state == "sdist"

    def dynamic_metadata(
        self, settings: Mapping[str, Any], _project: Mapping[str, Any]
    ) -> dict[str, list[str]]:
        if self.is_sdist:
            return {"dependencies": [settings["sdist"]]}
        try:
            major, minor = version("torch").split(".")[:2]
        except PackageNotFoundError:
            raise SystemExit(
                "costep builds against the installed PyTorch, and there is "
                "none. Run `pip install torch` first."
            ) from None
        return {"dependencies": [f"torch=={major}.{minor}.*"]}

    def dynamic_wheel(self, _settings: Mapping[str, Any]) -> dict[str, bool]:
        return {"dependencies": True}
