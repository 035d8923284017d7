"""Who may call what. Every route, known or not, needs a key or a session, unless it is named as public."""
