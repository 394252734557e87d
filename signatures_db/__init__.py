"""The signature database: its Arrow schema, reading, writing and queries."""
