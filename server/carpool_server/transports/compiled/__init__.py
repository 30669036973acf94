"""Both ports through the Rust crate in `server/front`, whose extension is `_front`."""
