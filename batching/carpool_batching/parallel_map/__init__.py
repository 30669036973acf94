"""A bounded, ordered map over any function, with threads or with asyncio."""
