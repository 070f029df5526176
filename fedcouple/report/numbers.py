"""Writes a score whose scale is not known."""


def score_text(value: float | None, decimals: int = 4) -> str:
    if value is None:
        return "–"
    if value and not 10.0 ** (1 - decimals) <= abs(value) < 1e9:
        return f"{value:.{decimals - 1}e}"
    return f"{value:,.{max(0, decimals + 1 - len(str(int(abs(value)))))}f}"
