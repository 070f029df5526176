"""Running a deployment from day to day: status, decisions, alerts, the live report and roll-back."""
