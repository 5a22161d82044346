from verl.tools.function_tool import function_tool


@function_tool
def add(a: int, b: int) -> str:
    """Adds.

    Args:
        a: One.
        b: Another.
    """
    return f"sum={a + b}"
