"""Who may call what. Every route, known or not, needs a key or a session, unless it is named as public."""

from appliance.access.guard import caller, log_in, log_out, protect, register_login, wants_page
from appliance.access.sessions import csrf_token, logged_in

__all__ = ["caller", "csrf_token", "log_in", "log_out", "logged_in", "protect", "register_login", "wants_page"]
