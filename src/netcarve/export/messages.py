"""Quotes other libraries' errors in netcarve's own."""


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200].rstrip(".")
