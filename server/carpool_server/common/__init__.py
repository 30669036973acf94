"""What every layer of the server may use. It imports none of them."""
