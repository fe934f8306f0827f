from idle import idle

__all__ = ["idle"]
