"""Amounts as people read them. Apart from the prices, which a config error should not wait to import."""


def money(usd: float | None) -> str:
    if usd is None:
        return "unknown"
    if usd >= 0.1 or not usd:
        return f"${usd:,.2f}"
    return f"${usd:.2g}" if usd >= 1e-4 else "under $0.0001"
