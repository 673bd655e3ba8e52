//! The protected stores, by module and function.

use std::cmp::Reverse;

use cfx_formats::report::{FunctionReport, ModuleReport};
use maud::{Markup, html};

use super::grouped;
use crate::terminal::counted;

const UNFOLDED_FUNCTIONS: usize = 6;

pub fn by_module(modules: &[ModuleReport]) -> Markup {
    let mut modules = Vec::from_iter(modules);
    modules.sort_by_key(|module| Reverse(module.secret_stores));
    let (secret, others) = modules.split_at(modules.partition_point(|it| it.secret_stores > 0));
    let most = secret.iter().flat_map(|it| &it.functions).map(|it| it.secret_stores).max();
    html! {
        @if secret.is_empty() { p { "The analysis saw no instruction store a secret." } }
        @for module in secret {
            @let (first, rest) = module.functions.split_at(module.functions.len().min(UNFOLDED_FUNCTIONS));
            h3 { code { (module.path.display()) } }
            p.note {
                (grouped(module.secret_stores)) " of its " (grouped(module.instructions))
                " instructions stored a secret in the analysis."
            }
            (functions(first, most))
            @if !rest.is_empty() {
                details { summary { (counted(rest.len() as u64, "more function")) } (functions(rest, most)) }
            }
        }
        @if !others.is_empty() {
            details {
                summary { (counted(others.len() as u64, "hardened module")) " stored no secret" }
                table {
                    tr { th { "Module" } th { "Seen to run" } }
                    @for module in others {
                        tr {
                            td { code { (module.path.display()) } }
                            td { @if module.profiled { "yes" } @else { "no" } }
                        }
                    }
                }
            }
        }
    }
}

/// `most` is the count that fills a bar.
fn functions(functions: &[FunctionReport], most: Option<u64>) -> Markup {
    let share = |stores: u64| 100.0 * stores as f64 / most.unwrap_or(1).max(1) as f64;
    html! {
        table.functions {
            tr { th { "Function" } th.number { "Stores" } th {} th.number { "Times run" } }
            @for function in functions {
                tr {
                    td { @match &function.name { Some(name) => code { (name) }, None => "outside any known function" } }
                    td.number { (grouped(function.secret_stores)) }
                    td { div.bar style=(format!("width:{:.1}%", share(function.secret_stores))) {} }
                    td.number { (grouped(function.executions)) }
                }
            }
        }
    }
}
