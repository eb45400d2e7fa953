//! Parses libpq's two kinds of connection string, the URL and `keyword=value` pairs, into keywords and values.
//!
//! An error never quotes the input, because any part of a malformed string may be the password.

use std::{collections::BTreeMap, iter::Peekable, str::Chars};

use percent_encoding::percent_decode_str;

pub type Keywords = BTreeMap<String, String>;

/// An error completes the sentence "The connection string …".
pub fn parse(text: &str) -> Result<Keywords, &'static str> {
    let text = text.trim();
    let mut keywords = match ["postgresql://", "postgres://"].iter().find_map(|scheme| text.strip_prefix(scheme)) {
        Some(rest) => url(rest)?,
        None => keyword_string(text)?,
    };
    if keywords.values().any(|value| value.contains('\0')) {
        return Err("contains a NUL byte");
    }
    keywords.retain(|_, value| !value.is_empty());
    Ok(keywords)
}

fn url(text: &str) -> Result<Keywords, &'static str> {
    let mut keywords = Keywords::new();
    let mut set = |keyword: &str, value: &str| -> Result<(), &'static str> {
        keywords.insert(decode(keyword)?, decode(value)?);
        Ok(())
    };

    let before_path = text.split('/').next().unwrap_or_default();
    let rest = match before_path.rfind('@').filter(|&at| !is_in_query(&text[..at])) {
        Some(at) => {
            let (user, password) = text[..at].split_once(':').unwrap_or((&text[..at], ""));
            set("user", user)?;
            set("password", password)?;
            &text[at + 1..]
        }
        None => text,
    };
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (addresses, database) = rest.split_once('/').unwrap_or((rest, ""));
    if database.contains('@') {
        return Err("has an @ after a /. In a password, write / as %2F");
    }
    let (hosts, ports): (Vec<_>, Vec<_>) = addresses.split(',').map(host_and_port).collect::<Result<_, _>>()?;
    set("host", &hosts.join(","))?;
    set("port", &ports.join(","))?;
    set("dbname", database)?;
    for parameter in query.split('&').filter(|parameter| !parameter.is_empty()) {
        match parameter.split_once('=').ok_or("has a parameter with no value")? {
            ("ssl", "true") => set("sslmode", "require")?,
            (keyword, value) => set(keyword, value)?,
        }
    }
    Ok(keywords)
}

/// Whether an `@` after this text is in the query, as in `host?user=me@corp`, or ends a password, as in `me:why?@host`.
fn is_in_query(before: &str) -> bool {
    before.split_once('?').is_some_and(|(_, query)| query.starts_with("user=") || query.contains("&user="))
}

fn host_and_port(address: &str) -> Result<(&str, &str), &'static str> {
    match address.strip_prefix('[') {
        Some(bracketed) => {
            let (host, rest) = bracketed.split_once(']').ok_or("has an IPv6 address with no closing bracket")?;
            Ok((host, rest.strip_prefix(':').unwrap_or(rest)))
        }
        None => Ok(address.split_once(':').unwrap_or((address, ""))),
    }
}

fn decode(text: &str) -> Result<String, &'static str> {
    percent_decode_str(text).decode_utf8().map(Into::into).map_err(|_| "has a % escape that is not UTF-8")
}

fn keyword_string(text: &str) -> Result<Keywords, &'static str> {
    let mut keywords = Keywords::new();
    let mut characters = text.chars().peekable();
    let skip_space = |characters: &mut Peekable<Chars>| while characters.next_if(|c| c.is_whitespace()).is_some() {};
    while characters.peek().is_some() {
        let keyword = std::iter::from_fn(|| characters.next_if(|&c| c == '_' || c.is_ascii_alphanumeric())).collect();
        skip_space(&mut characters);
        characters.next_if_eq(&'=').ok_or("is neither a postgres:// URL nor keyword=value pairs")?;
        skip_space(&mut characters);
        keywords.insert(keyword, value(&mut characters)?);
        skip_space(&mut characters);
    }
    Ok(keywords)
}

fn value(characters: &mut Peekable<Chars>) -> Result<String, &'static str> {
    let quoted = characters.next_if_eq(&'\'').is_some();
    let mut value = String::new();
    loop {
        match characters.next() {
            None if quoted => return Err("has a quote that is not closed"),
            None => return Ok(value),
            Some('\'') if quoted => return Ok(value),
            Some(space) if space.is_whitespace() && !quoted => return Ok(value),
            Some('\\') => value.extend(characters.next()),
            Some(other) => value.push(other),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> String {
        parse(text).unwrap().iter().map(|(keyword, value)| format!("{keyword}={value}")).collect::<Vec<_>>().join("|")
    }

    #[test]
    fn reads_urls() {
        assert_eq!(read("postgres://me:p%2Fw@db:6/shop\n"), "dbname=shop|host=db|password=p/w|port=6|user=me");
        assert_eq!(read("postgres://me:a@b?c@db"), "host=db|password=a@b?c|user=me");
        assert_eq!(read("postgresql://[::1]:1,b?user=me@corp"), "host=::1,b|port=1,|user=me@corp");
        assert_eq!(read("postgres:///shop?host=%2Frun&ssl=true"), "dbname=shop|host=/run|sslmode=require");
    }

    #[test]
    fn reads_keyword_strings() {
        assert_eq!(read(r"host = db  password='a \'b\' c' user=x\ y port=''"), "host=db|password=a 'b' c|user=x y");
    }

    #[test]
    fn refuses_malformed_text() {
        for text in ["mysql://db/a?b=c", "host='db", "postgres://[::1", "postgres://db?x", "postgres://me:1/b@db"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }

    proptest::proptest! {
        #[test]
        fn never_panics(text in "(postgres://)?[a-cé:/@?&=%,'\\\\ \\[\\]0]{0,30}") {
            let _ = parse(&text);
        }
    }
}
