//! Runs small C programs under DynamoRIO and the client.

#[cfg(test)]
mod endings;
#[cfg(test)]
mod flow;
#[cfg(test)]
mod hardened;
#[cfg(test)]
mod harness;
#[cfg(test)]
mod journals;
#[cfg(test)]
mod pointers;
#[cfg(test)]
mod reference;
#[cfg(test)]
mod repeats;
#[cfg(test)]
mod sessions;
#[cfg(test)]
mod sharing;
#[cfg(test)]
mod sources;
#[cfg(test)]
mod stacks;
#[cfg(test)]
mod steering;
