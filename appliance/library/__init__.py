"""The models that this appliance holds, and how they get here."""
