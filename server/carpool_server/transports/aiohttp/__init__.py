"""HTTP through aiohttp."""
