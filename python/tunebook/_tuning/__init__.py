"""The tuning loop: it joins search, measuring and the database."""
