//! CSV as programs, people and spreadsheets save it.

use serde_json::json;

use crate::{Desk, assert_has, column};

const CLEAN: &str = "time,key,cost\n1738324859.5,zoë,2\n1738324860,bob,1\n1738324861,zoë,2\n";

#[test]
fn a_table_reads_the_same_however_it_was_saved() {
    let tabbed = format!("\u{feff}{}", CLEAN.replace(',', "\t"));
    let utf_16 = tabbed.encode_utf16();
    let texts = [
        CLEAN.to_owned(),
        CLEAN.trim_end().to_owned(),
        CLEAN.replace(',', ";").replace('.', ","),
        CLEAN.replace(',', " , "),
        CLEAN.replace('\n', "\r\n"),
        CLEAN.replace('\n', "\r"),
        CLEAN.replace('\n', ",,\n\n,,,,\n"),
        CLEAN.replace("time,key,cost", "\u{feff}\"Time\",\"KEY\",\" Cost\""),
        CLEAN.replace("bob,1\n", "bob,1.0\ntime,key,cost\n"),
        CLEAN
            .replace("cost", "cost,note")
            .replace("bob,1", "bob,1,\"two\n\nlines, \"\"quoted\"\"\""),
        CLEAN.replace("1738324859.5", "2025-01-31T13:00:59.5+01:00"),
        format!("Requests by time, key and cost\n\n{CLEAN}"),
        format!("Date,31 January\n{CLEAN}"),
        format!("sep=;\n{}", CLEAN.replace(',', ";")),
    ];
    for saved in texts
        .map(String::into_bytes)
        .into_iter()
        .chain([utf_16.flat_map(u16::to_le_bytes).collect()])
    {
        let (desk, saved) = (Desk::with_log(&saved), String::from_utf8_lossy(&saved));
        let decisions = desk.decisions("log --limit 3/min");
        assert_eq!(
            column(&decisions, "/key"),
            json!(["zoë", "bob", "zoë"]),
            "{saved}"
        );
        assert_eq!(
            column(&decisions, "/retry_after"),
            json!([0, 0, 58.5]),
            "{saved}"
        );
        assert_eq!(desk.text("log --limit 3/min").1, "", "{saved}");
    }
}

#[test]
fn columns_can_be_named_and_no_key_means_one_key() {
    let desk = Desk::with_log("When,User,Input Tokens\n0,ann,6\n1.5,bob,6\n");
    let arguments = "log --limit 10/min --time when --cost input_tokens";
    assert_eq!(
        column(&desk.decisions(arguments), "/allowed"),
        json!([true, false])
    );
    assert_has(
        &desk.text(arguments).1,
        "all requests count as one client's",
    );
    assert_eq!(
        column(
            &desk.decisions(&format!("{arguments} --key user")),
            "/allowed"
        ),
        json!([true, true])
    );
    desk.assert_fails(
        &format!("{arguments} --key usr"),
        "no column is called \"usr\", which --key names",
    );
}

#[test]
fn a_doubtful_table_gets_a_message_that_names_the_cause() {
    for (table, cause) in [
        (
            "time,key\n01/02/2025 12:00:59,ann\n",
            "log:2: the time \"01/02/2025 12:00:59\" may have its day or its month first",
        ),
        (
            "time,key,cost\n1,ann,\"1,000\"\n",
            "the cost \"1,000\" is not a whole number",
        ),
        (
            "time,key,cost\n1,ann,1,000\n",
            "4 cells under 3 column names",
        ),
        (
            "time,key,Key\n1,ann,bob\n",
            "two columns are called \"key\"",
        ),
        (
            "time,key\n1,ann\n2,\"bob\n3,cy\n",
            "the quote that opens on line 3 is never closed",
        ),
    ] {
        Desk::with_log(table).assert_fails("log --limit 1/min", cause);
    }
}

#[test]
fn a_header_in_an_error_shows_its_names_but_no_key() {
    let desk = Desk::with_log("time,downstream_remote_address,made-up-0123456789abcdef01234567\n");
    desk.assert_fails(
        "log --limit 1/min --key user",
        "the header is: time,downstream_remote_address,made…4567\n",
    );
}
