//! Reads and writes arrays of one dimension in PostgreSQL's text format, such as `{1,NULL,"a b"}`.

use std::borrow::Cow;

/// Whether an array has at most one dimension, which starts at 1.
pub fn is_list(array: &str) -> bool {
    array.starts_with('{') && !array.starts_with("{{")
}

/// Returns the elements, where `None` is NULL. Returns `None` unless the array [is a list](is_list).
pub fn elements(array: &str) -> Option<Vec<Option<Cow<'_, str>>>> {
    let mut rest = array.strip_prefix('{').filter(|_| is_list(array))?.strip_suffix('}')?;
    let mut elements = Vec::new();
    while !rest.is_empty() {
        let (element, after) = match rest.strip_prefix('"') {
            Some(quoted) => unquote(quoted).map(|(text, after)| (Some(text), after))?,
            None => {
                let (text, after) = rest.split_at(rest.find(',').unwrap_or(rest.len()));
                ((text != "NULL").then_some(text.into()), after)
            }
        };
        elements.push(element);
        rest = if after.is_empty() { after } else { after.strip_prefix(',')? };
    }
    Some(elements)
}

/// Takes what follows an opening quote. Returns the element, and what follows its closing quote.
fn unquote(quoted: &str) -> Option<(Cow<'_, str>, &str)> {
    let (mut text, mut rest) = (String::new(), quoted);
    loop {
        let (plain, special) = rest.split_at(rest.find(['"', '\\'])?);
        if let Some(after) = special.strip_prefix('"') {
            return Some((if text.is_empty() { plain.into() } else { (text + plain).into() }, after));
        }
        let mut escaped = special[1..].chars();
        text.push_str(plain);
        text.push(escaped.next()?);
        rest = escaped.as_str();
    }
}

/// Prints elements as PostgreSQL does.
pub fn print(elements: impl IntoIterator<Item = Option<impl AsRef<str>>>) -> String {
    let is_special = |character: char| "{},\"\\ \t\n\r\x0b\x0c".contains(character);
    let mut array = String::from("{");
    for (index, element) in elements.into_iter().enumerate() {
        if index > 0 {
            array.push(',');
        }
        match element.as_ref().map(AsRef::as_ref) {
            None => array.push_str("NULL"),
            Some(text) if text.is_empty() || text.eq_ignore_ascii_case("NULL") || text.contains(is_special) => {
                array.extend(["\"", &text.replace('\\', "\\\\").replace('"', "\\\""), "\""]);
            }
            Some(text) => array.push_str(text),
        }
    }
    array + "}"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_and_prints_what_postgres_prints() {
        let cases: [(&str, &[Option<&str>]); _] = [
            ("{}", &[]),
            ("{NULL}", &[None]),
            (
                r#"{"",x,"NULL",NULL,"a b","{1,2}"}"#,
                &[Some(""), Some("x"), Some("NULL"), None, Some("a b"), Some("{1,2}")],
            ),
            (r#"{"\"é\\","\\",é}"#, &[Some("\"é\\"), Some("\\"), Some("é")]),
        ];
        for (array, expected) in cases {
            let found = elements(array).unwrap();
            assert_eq!(found.iter().map(Option::as_deref).collect::<Vec<_>>(), expected);
            assert_eq!(print(found), array);
        }
    }

    #[test]
    fn another_shape_has_no_elements() {
        for array in ["{{1,2},{3,4}}", "[0:1]={1,2}", "{\"a}", "{\"a\"b}", "{\"a\\}", "1"] {
            assert_eq!(elements(array), None, "{array}");
        }
    }
}
