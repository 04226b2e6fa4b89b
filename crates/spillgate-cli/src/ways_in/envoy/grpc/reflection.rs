//! `grpc.reflection.v1.ServerReflection`, whose messages `v1alpha` shares.

use prost::{Message, Oneof};
use prost_types::FileDescriptorProto;

use super::call::{Call, Failure, NOT_FOUND};
use super::schema::{FILES, SERVICES};

#[derive(Clone, PartialEq, Message)]
struct Request {
    #[prost(string, tag = "1")]
    host: String,
    #[prost(oneof = "Question", tags = "3, 4, 5, 6, 7")]
    question: Option<Question>,
}

#[derive(Clone, PartialEq, Oneof)]
enum Question {
    #[prost(string, tag = "3")]
    FileByName(String),
    #[prost(string, tag = "4")]
    FileWithSymbol(String),
    #[prost(bytes, tag = "5")]
    FileWithExtension(Vec<u8>),
    #[prost(string, tag = "6")]
    ExtensionsOf(String),
    #[prost(string, tag = "7")]
    Services(String),
}

#[derive(Clone, PartialEq, Message)]
struct Response {
    #[prost(string, tag = "1")]
    valid_host: String,
    #[prost(message, optional, tag = "2")]
    original_request: Option<Request>,
    #[prost(oneof = "Answer", tags = "4, 5, 6, 7")]
    answer: Option<Answer>,
}

#[derive(Clone, PartialEq, Oneof)]
enum Answer {
    #[prost(message, tag = "4")]
    Files(Files),
    /// The type's name, and no numbers.
    #[prost(message, tag = "5")]
    Extensions(String),
    #[prost(message, tag = "6")]
    Services(Services),
    #[prost(message, tag = "7")]
    Error(Error),
}

#[derive(Clone, PartialEq, Message)]
struct Files {
    #[prost(message, repeated, tag = "1")]
    files: Vec<FileDescriptorProto>,
}

#[derive(Clone, PartialEq, Message)]
struct Services {
    #[prost(message, repeated, tag = "1")]
    names: Vec<String>,
}

#[derive(Clone, PartialEq, Message)]
struct Error {
    #[prost(int32, tag = "1")]
    code: i32,
    #[prost(string, tag = "2")]
    message: String,
}

pub async fn converse(call: &mut Call<'_>) -> Result<(), Failure> {
    while let Some(request) = call.message::<Request>().await? {
        let answer = request.question.as_ref().and_then(answer);
        call.send(&Response {
            valid_host: request.host.clone(),
            original_request: Some(request),
            answer: answer.or(Some(Answer::Error(Error {
                code: NOT_FOUND.into(),
                message: "there is no such file or symbol".into(),
            }))),
        })?;
        call.flush().await?;
    }
    Ok(())
}

fn answer(question: &Question) -> Option<Answer> {
    let declaring = |symbol: &str| FILES.iter().find(|file| declares(file, symbol));
    let file = match question {
        Question::FileByName(name) => FILES.iter().find(|file| file.name() == name)?,
        Question::FileWithSymbol(symbol) => declaring(symbol)?,
        Question::FileWithExtension(_) => return None,
        Question::ExtensionsOf(name) => {
            return declaring(name).map(|_| Answer::Extensions(name.clone()));
        }
        Question::Services(_) => {
            let names = SERVICES.map(String::from).into();
            return Some(Answer::Services(Services { names }));
        }
    };
    let is_imported =
        |it: &&FileDescriptorProto| file.dependency.iter().any(|name| name == it.name());
    let files = [file].into_iter().chain(FILES.iter().filter(is_imported));
    let files = files.cloned().collect();
    Some(Answer::Files(Files { files }))
}

/// Whether `symbol` is one of the file's types or services, or lies within one.
fn declares(file: &FileDescriptorProto, symbol: &str) -> bool {
    let within = symbol
        .strip_prefix(file.package())
        .and_then(|it| it.strip_prefix('.'));
    let outermost = within.and_then(|it| it.split('.').next());
    (file.message_type.iter().map(|it| it.name()))
        .chain(file.service.iter().map(|it| it.name()))
        .any(|name| Some(name) == outermost)
}
