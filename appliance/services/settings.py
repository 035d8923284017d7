"""The daemon's own settings."""

import threading
from collections.abc import Mapping

from pydantic import Field

from appliance.home import Home
from appliance.settings.daemon import DaemonSettings, change_settings, fixed_settings, read_settings, save_settings
from appliance.views import View


class SettingsView(View):
    values: DaemonSettings = Field(description="With each secret masked.")
    fixed: dict[str, str] = Field(description="The settings that cannot be changed here, and what fixes each.")


class SettingsService:
    def __init__(self, home: Home) -> None:
        self._home, self._lock = home, threading.Lock()
        self.current = read_settings(home)

    def view(self) -> SettingsView:
        return SettingsView.model_construct(values=self.current.masked(), fixed=fixed_settings(self._home))

    def change(self, changes: Mapping[str, object]) -> SettingsView:
        """None or "" clears a setting, and a masked secret stays as it is. A list may be comma-separated text."""
        with self._lock:
            self.current = change_settings(self._home, changes)
        return self.view()

    def declare(self, parsed: Mapping[str, object]) -> None:
        """For a config file, which may change what it owns."""
        with self._lock:
            self.current = save_settings(self._home, parsed)
