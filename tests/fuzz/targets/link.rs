//! An invite's link: one that is accepted names a bare https origin, and reads the same when printed again.

use url::Url;

use crate::connector::Link;

pub fn check(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let link = match Link::parse(&text) {
        Ok(link) => link,
        Err(error) => {
            assert!(!format!("{error:#}").contains("7K3M9"), "the error quotes the seeds' code");
            return false;
        }
    };
    let printed = link.reveal();
    assert!(printed.chars().all(|c| c.is_ascii_alphanumeric() || ":/.-_#[]".contains(c)), "{printed}");

    let url = Url::parse(&printed).expect("a link is a URL");
    assert_eq!((url.scheme(), url.username(), url.path(), url.query()), ("https", "", "/join", None));
    assert_eq!(url.port_or_known_default(), Some(link.url.port));

    let parts =
        |link: Link| (link.url.host, link.url.port, link.url.is_forwarded, link.code.hash(), link.pin);
    assert_eq!(Link::parse(&printed).ok().map(parts), Some(parts(link)));
    true
}
