// Calls the server at the given address with grpc-go, whose HTTP/2 is its own, and prints the name
// of each case that passes. It gets the messages' descriptors by reflection.
package main

import (
	"context"
	"encoding/base64"
	"encoding/binary"
	"fmt"
	"io"
	"log"
	"math/rand"
	"os"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/encoding/gzip"
	health "google.golang.org/grpc/health/grpc_health_v1"
	reflection "google.golang.org/grpc/reflection/grpc_reflection_v1"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/descriptorpb"
	"google.golang.org/protobuf/types/dynamicpb"
)

const (
	service = "carpool.v1.Inference"
	special = "\t\ntest with whitespace\r\nand Unicode BMP ☺ and non-BMP 😈\t\n"
)

var (
	connection *grpc.ClientConn
	messages   protoreflect.MessageDescriptors
	encode     = base64.StdEncoding.EncodeToString
)

func expect[T comparable](got, wanted T) {
	if got != wanted {
		log.Panicf("got %.200v, wanted %.200v", got, wanted)
	}
}

func must[T any](value T, err error) T {
	expect(err, nil)
	return value
}

func message(name protoreflect.Name, json string) *dynamicpb.Message {
	made := dynamicpb.NewMessage(messages.ByName(name))
	expect(protojson.Unmarshal([]byte(json), made), nil)
	return made
}

func field(of protoreflect.Message, name protoreflect.Name) protoreflect.Value {
	return of.Get(of.Descriptor().Fields().ByName(name))
}

func payloadOf(response protoreflect.Message) string {
	return string(field(field(response, "outputs").List().Get(0).Message(), "data").Bytes())
}

// A request as JSON, and the payload of its response.
func exchange(sent, wanted int, moreFeeds string) (string, string) {
	payload := make([]byte, max(sent, wanted))
	for i := range payload {
		if payload[i] = byte(rand.Intn(16)); i >= sent {
			payload[i] = payload[i-sent]
		}
	}
	size := binary.LittleEndian.AppendUint32(nil, uint32(wanted))
	return fmt.Sprintf(`{"model": "mirror", "feeds": [
		{"name": "payload", "dtype": "DATA_TYPE_UINT8", "shape": [1, %d], "data": "%s"},
		{"name": "size", "dtype": "DATA_TYPE_INT32", "shape": [1], "data": "%s"}%s]}`,
		sent, encode(payload[:sent]), encode(size), moreFeeds), string(payload[:wanted])
}

func call(ctx context.Context, method, json string, options ...grpc.CallOption) (string, error) {
	response := message("RunResponse", "{}")
	err := connection.Invoke(ctx, "/"+method, message("RunRequest", json), response, options...)
	if err != nil {
		return "", err
	}
	return payloadOf(response), nil
}

func largeUnary(ctx context.Context, options ...grpc.CallOption) {
	for range 4 {
		json, wanted := exchange(271828, 314159, "")
		expect(must(call(ctx, service+"/Run", json, options...)), wanted)
	}
}

func open(ctx context.Context) grpc.ClientStream {
	both := &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}
	return must(connection.NewStream(ctx, both, "/"+service+"/RunStream"))
}

func pingPong(stream grpc.ClientStream, sent, wanted int) {
	json, payload := exchange(sent, wanted, "")
	expect(stream.SendMsg(message("RunStreamRequest", `{"requests": [`+json+`]}`)), nil)
	reply := message("RunStreamResponse", "{}")
	expect(stream.RecvMsg(reply), nil)
	outcome := field(reply, "outcomes").List().Get(0).Message()
	expect(payloadOf(field(outcome, "response").Message()), payload)
}

func ending(stream grpc.ClientStream) error {
	return stream.RecvMsg(message("RunStreamResponse", "{}"))
}

var cases = map[string]func(context.Context){
	"health": func(ctx context.Context) {
		client, request := health.NewHealthClient(connection), &health.HealthCheckRequest{}
		expect(must(client.Check(ctx, request)).Status, health.HealthCheckResponse_SERVING)
		watch := must(client.Watch(ctx, request))
		expect(must(watch.Recv()).Status, health.HealthCheckResponse_SERVING)
	},
	"large_unary":             func(ctx context.Context) { largeUnary(ctx) },
	"client_compressed_unary": func(ctx context.Context) { largeUnary(ctx, grpc.UseCompressor(gzip.Name)) },
	"concurrent_large_unary": func(ctx context.Context) {
		var callers sync.WaitGroup
		for range 25 {
			callers.Go(func() { largeUnary(ctx) })
		}
		callers.Wait()
	},
	"ping_pong": func(ctx context.Context) {
		stream := open(ctx)
		for _, sizes := range [][2]int{{27182, 31415}, {8, 9}, {1828, 2653}, {45904, 58979}} {
			pingPong(stream, sizes[0], sizes[1])
		}
		expect(stream.CloseSend(), nil)
		expect(ending(stream), io.EOF)
	},
	"empty_stream": func(ctx context.Context) {
		stream := open(ctx)
		expect(stream.CloseSend(), nil)
		expect(ending(stream), io.EOF)
	},
	"cancel_after_first_response": func(ctx context.Context) {
		brief, cancel := context.WithCancel(ctx)
		stream := open(brief)
		pingPong(stream, 27182, 31415)
		cancel()
		expect(status.Code(ending(stream)), codes.Canceled)
		largeUnary(ctx)
	},
	"timeout_on_sleeping_server": func(ctx context.Context) {
		brief, cancel := context.WithTimeout(ctx, 500*time.Millisecond)
		defer cancel()
		expect(status.Code(ending(open(brief))), codes.DeadlineExceeded)
	},
	"special_status_message": func(ctx context.Context) {
		json, _ := exchange(1, 1, `, {"name": "complaint", "dtype": "DATA_TYPE_STRING",
			"shape": [1], "strings": ["`+encode([]byte(special))+`"]}`)
		_, err := call(ctx, service+"/Run", json)
		expect(status.Code(err), codes.InvalidArgument)
		expect(status.Convert(err).Message(), special)
	},
	"unimplemented": func(ctx context.Context) {
		for _, method := range []string{service + "/UnimplementedCall", "Unimplemented/Call"} {
			_, err := call(ctx, method, "{}")
			expect(status.Code(err), codes.Unimplemented)
		}
	},
}

func main() {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	plain := grpc.WithTransportCredentials(insecure.NewCredentials())
	connection = must(grpc.NewClient(os.Args[1], plain))

	asking := must(reflection.NewServerReflectionClient(connection).ServerReflectionInfo(ctx))
	symbol := &reflection.ServerReflectionRequest_FileContainingSymbol{FileContainingSymbol: service}
	expect(asking.Send(&reflection.ServerReflectionRequest{MessageRequest: symbol}), nil)
	files := must(asking.Recv()).GetFileDescriptorResponse().GetFileDescriptorProto()
	file := &descriptorpb.FileDescriptorProto{}
	expect(proto.Unmarshal(files[0], file), nil)
	messages = must(protodesc.NewFile(file, nil)).Messages()

	for name, run := range cases {
		run(ctx)
		fmt.Println(name)
	}
}
