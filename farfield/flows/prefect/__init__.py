"""The Prefect engine, with its server, schedules and UI."""
