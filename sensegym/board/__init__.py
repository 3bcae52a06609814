"""The leaderboard: submissions, entries, their ranking and verification, and the published pages."""
