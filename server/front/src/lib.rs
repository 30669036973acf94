//! Carpool's compiled transport. It speaks gRPC and HTTP, and knows no protocol on top of them.
//!
//! A message goes to Python whole, unless Python has taught a `template` that it fits. Then only
//! its tensors do, in one bundle with all the others that fit that template in the same turn.
//!
//! | Module | Job |
//! |---|---|
//! | `listener`, `tls` | Accept connections, and end them for their number, idleness or age |
//! | `grpc`, `framing`, `mending`, `http` | One call or request, from its headers to its reply |
//! | `template`, `numbers`, `reply` | Messages to tensors, and tensors to replies |
//! | `budget`, `replies`, `fields` | Count what callers make the server hold |
//! | `load` | The calls of `carpool bench` |
//! | `inbox` | What waits for Python |
//! | `python` | The boundary. No other module, and none of this crate's threads, takes the GIL |

#![deny(unsafe_code)]

pub mod body;
pub mod budget;
pub mod fields;
pub mod framing;
pub mod front;
pub mod grpc;
pub mod http;
pub mod inbox;
pub mod listener;
pub mod load;
pub mod mending;
pub mod numbers;
#[cfg(feature = "python")]
mod python;
pub mod replies;
pub mod reply;
pub mod status;
pub mod template;
pub mod tls;
