"""The HTML report and the audit, made from run folders alone."""
