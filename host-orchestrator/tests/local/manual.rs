//! The manual's links lead somewhere, and its workloads parse.

use std::fs;
use std::path::{Path, PathBuf};

use cfx_formats::workload::Workload;
use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

fn pages() -> Vec<PathBuf> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").canonicalize().unwrap();
    let pattern = format!("{}/docs/**/*.md", glob::Pattern::escape(root.to_str().unwrap()));
    glob::glob(&pattern).unwrap().map(Result::unwrap).chain([root.join("README.md")]).collect()
}

fn events(page: &Path) -> Vec<Event<'static>> {
    let text = fs::read_to_string(page).unwrap();
    Parser::new_ext(&text, Options::ENABLE_TABLES).map(Event::into_static).collect()
}

/// The text of each element that `is_start` accepts.
fn texts(page: &Path, is_start: impl Fn(&Tag) -> bool) -> Vec<String> {
    let (mut texts, mut open) = (Vec::new(), None);
    for event in events(page) {
        match event {
            Event::Start(tag) if is_start(&tag) => open = Some(String::new()),
            Event::Text(text) | Event::Code(text) => open.iter_mut().for_each(|it| *it += &text),
            Event::End(TagEnd::Heading(_) | TagEnd::CodeBlock) => texts.extend(open.take()),
            _ => {}
        }
    }
    texts
}

fn anchors(page: &Path) -> Vec<String> {
    let dropped = |it: char| !it.is_alphanumeric() && !"-_ ".contains(it);
    let headings = texts(page, |tag| matches!(tag, Tag::Heading { .. }));
    headings.iter().map(|it| it.to_lowercase().replace(dropped, "").replace(' ', "-")).collect()
}

#[test]
fn every_link_leads_somewhere_and_every_page_is_linked() {
    let (mut broken, mut unlinked) = (Vec::new(), pages());
    for page in pages() {
        for event in events(&page) {
            let Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) = event
            else {
                continue;
            };
            let (file, anchor) = dest_url.split_once('#').unwrap_or((&dest_url, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            match target.canonicalize() {
                _ if dest_url.starts_with("https://") => {}
                Ok(target)
                    if anchor.is_empty() || anchors(&target).iter().any(|it| it == anchor) =>
                {
                    unlinked.retain(|it| *it != target || *it == page)
                }
                _ => broken.push(format!("{}: {dest_url}", page.display())),
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
    assert!(matches!(&unlinked[..], [readme] if readme.ends_with("README.md")), "{unlinked:#?}");
}

#[test]
fn every_whole_workload_parses() {
    let is_toml = |tag: &Tag| *tag == Tag::CodeBlock(CodeBlockKind::Fenced("toml".into()));
    let blocks = pages().into_iter().flat_map(|page| texts(&page, is_toml));
    let workloads = Vec::from_iter(blocks.filter(|block| block.starts_with("version")));
    assert!(workloads.len() >= 3);
    for text in workloads {
        Workload::parse(text.as_bytes()).unwrap();
    }
}
