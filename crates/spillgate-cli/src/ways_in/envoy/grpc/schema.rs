//! What reflection tells of our services: the fields that we read or write, under their real names.
//! Envoy's own files import dozens of others, for options that no caller needs.

use std::sync::LazyLock;

use prost_types::field_descriptor_proto::{Label, Type};
use prost_types::{
    DescriptorProto, EnumDescriptorProto, EnumValueDescriptorProto, FieldDescriptorProto,
    FileDescriptorProto, MethodDescriptorProto, ServiceDescriptorProto,
};

use crate::ways_in::envoy::messages::{Code, Unit};

pub const RATE_LIMIT_SERVICE: &str = "envoy.service.ratelimit.v3.RateLimitService";
pub const SERVICES: [&str; 2] = [RATE_LIMIT_SERVICE, "grpc.health.v1.Health"];

const DURATION: &str = "google/protobuf/duration.proto";
const WRAPPERS: &str = "google/protobuf/wrappers.proto";

pub static FILES: LazyLock<[FileDescriptorProto; 4]> = LazyLock::new(|| {
    let duration = message("Duration", ["int64 seconds 1", "int32 nanos 2"]);
    let wrapper = message("UInt64Value", ["uint64 value 1"]);
    [
        rate_limit(),
        health(),
        file(DURATION, "google.protobuf", vec![duration]),
        file(WRAPPERS, "google.protobuf", vec![wrapper]),
    ]
});

#[rustfmt::skip]
fn rate_limit() -> FileDescriptorProto {
    let messages = vec![
        message("RateLimitRequest", ["string domain 1", "repeated RateLimitDescriptor descriptors 2", "uint32 hits_addend 3"]),
        message("RateLimitDescriptor", [
            "repeated Entry entries 1", "RateLimitOverride limit 2",
            ".google.protobuf.UInt64Value hits_addend 3", "bool is_negative_hits 4",
        ]),
        message("Entry", ["string key 1", "string value 2"]),
        message("RateLimitOverride", ["uint32 requests_per_unit 1", "enum RateLimit.Unit unit 2"]),
        with_enum("Code", &Code::NAMES, message("RateLimitResponse", [
            "enum RateLimitResponse.Code overall_code 1", "repeated DescriptorStatus statuses 2",
            "repeated HeaderValue response_headers_to_add 3",
        ])),
        message("DescriptorStatus", [
            "enum RateLimitResponse.Code code 1", "RateLimit current_limit 2",
            "uint32 limit_remaining 3", ".google.protobuf.Duration duration_until_reset 4",
        ]),
        with_enum("Unit", &Unit::NAMES, message("RateLimit", [
            "uint32 requests_per_unit 1", "enum RateLimit.Unit unit 2", "string name 3",
        ])),
        message("HeaderValue", ["string key 1", "string value 2"]),
    ];
    let mut file = file("envoy/service/ratelimit/v3/rls.proto", "envoy.service.ratelimit.v3", messages);
    file.dependency = vec![DURATION.into(), WRAPPERS.into()];
    with_service(file, "RateLimitService", "RateLimit", &[("ShouldRateLimit", false)])
}

fn health() -> FileDescriptorProto {
    let statuses = ["UNKNOWN", "SERVING", "NOT_SERVING", "SERVICE_UNKNOWN"];
    let response = message(
        "HealthCheckResponse",
        ["enum HealthCheckResponse.ServingStatus status 1"],
    );
    let messages = vec![
        message("HealthCheckRequest", ["string service 1"]),
        with_enum("ServingStatus", &statuses, response),
    ];
    let file = file("grpc/health/v1/health.proto", "grpc.health.v1", messages);
    with_service(
        file,
        "Health",
        "HealthCheck",
        &[("Check", false), ("Watch", true)],
    )
}

fn file(name: &str, package: &str, mut messages: Vec<DescriptorProto>) -> FileDescriptorProto {
    let fields = messages.iter_mut().flat_map(|message| &mut message.field);
    for name in fields.filter_map(|field| field.type_name.as_mut()) {
        if !name.starts_with('.') {
            *name = format!(".{package}.{name}");
        }
    }
    FileDescriptorProto {
        name: Some(name.into()),
        package: Some(package.into()),
        syntax: Some("proto3".into()),
        message_type: messages,
        ..Default::default()
    }
}

/// Each method, with whether it streams its answers, takes `{stem}Request` and gives `{stem}Response`.
fn with_service(
    mut file: FileDescriptorProto,
    name: &str,
    stem: &str,
    methods: &[(&str, bool)],
) -> FileDescriptorProto {
    let method = |&(name, streams): &(&str, bool)| MethodDescriptorProto {
        name: Some(name.into()),
        input_type: Some(format!(".{}.{stem}Request", file.package())),
        output_type: Some(format!(".{}.{stem}Response", file.package())),
        server_streaming: Some(streams),
        ..Default::default()
    };
    file.service = vec![ServiceDescriptorProto {
        name: Some(name.into()),
        method: methods.iter().map(method).collect(),
        options: None,
    }];
    file
}

fn message<const N: usize>(name: &str, fields: [&str; N]) -> DescriptorProto {
    DescriptorProto {
        name: Some(name.into()),
        field: fields.map(field).into(),
        ..Default::default()
    }
}

fn with_enum(name: &str, values: &[&str], mut message: DescriptorProto) -> DescriptorProto {
    let value = |(number, name): (i32, &&str)| EnumValueDescriptorProto {
        name: Some((*name).into()),
        number: Some(number),
        options: None,
    };
    message.enum_type.push(EnumDescriptorProto {
        name: Some(name.into()),
        value: (0..).zip(values).map(value).collect(),
        ..Default::default()
    });
    message
}

/// `[repeated | enum] TYPE NAME NUMBER`.
fn field(declaration: &str) -> FieldDescriptorProto {
    let mut words = declaration.rsplit(' ');
    let [number, name, type_name, prefix] = [(); 4].map(|()| words.next().unwrap_or_default());
    let scalar = Type::from_str_name(&format!("TYPE_{}", type_name.to_uppercase()));
    let (label, named) = match prefix {
        "repeated" => (Label::Repeated, Type::Message),
        "enum" => (Label::Optional, Type::Enum),
        _ => (Label::Optional, Type::Message),
    };
    FieldDescriptorProto {
        name: Some(name.into()),
        number: number.parse().ok(),
        label: Some(label.into()),
        r#type: Some(scalar.unwrap_or(named).into()),
        type_name: scalar.is_none().then(|| type_name.into()),
        ..Default::default()
    }
}
